# Servers and a job of CPU workers. Create the file `token` here first:
#   openssl rand -hex 32 > token
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: thinwire

resources:
  - namespace.yaml
  - servers.yaml
  - workers.yaml
  - network-policy.yaml

images:
  - name: thinwire
    newName: thinwire # where you pushed the image of deploy/docker/cpu.Dockerfile
    newTag: 0.1.0

configMapGenerator:
  - name: thinwire-job
    envs: [job.env]
  - name: thinwire-scripts
    files: [start-workers]

secretGenerator:
  - name: thinwire-token
    files: [token]

replacements:
  - source: {kind: ConfigMap, name: thinwire-job, fieldPath: data.SHARDS}
    targets:
      - select: {kind: StatefulSet}
        fieldPaths: [spec.replicas]
  - source: {kind: ConfigMap, name: thinwire-job, fieldPath: data.WORKER_PODS}
    targets:
      - select: {kind: Job}
        fieldPaths: [spec.completions, spec.parallelism]
