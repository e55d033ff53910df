# Workers need no inbound port, and servers never call out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: thinwire-worker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: thinwire
      app.kubernetes.io/component: worker
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: thinwire-server
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: thinwire
      app.kubernetes.io/component: server
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: thinwire}
      ports: [{port: grpc}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}]
