# Your own PyTorch script in place of thinwire-worker: replace train.py.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: thinwire
resources:
  - ../../base

configMapGenerator:
  - name: thinwire-code
    files: [train.py]

patches:
  - path: workers.yaml
