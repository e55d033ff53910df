# Mutual TLS, besides the token. Fill certificates/ first, with ./make-certificates or your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: thinwire
resources:
  - ../../base

secretGenerator:
  - name: thinwire-server-tls
    type: kubernetes.io/tls
    files: [certificates/ca.crt, tls.crt=certificates/server.crt, tls.key=certificates/server.key]
  - name: thinwire-worker-tls
    type: kubernetes.io/tls
    files: [certificates/ca.crt, tls.crt=certificates/worker.crt, tls.key=certificates/worker.key]

patches:
  - path: volumes.yaml
  - target: {kind: StatefulSet}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --tls-ca=/thinwire/tls/ca.crt
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --tls-cert=/thinwire/tls/tls.crt
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --tls-key=/thinwire/tls/tls.key
