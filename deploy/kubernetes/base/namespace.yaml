apiVersion: v1
kind: Namespace
metadata:
  name: thinwire
  labels:
    pod-security.kubernetes.io/enforce: restricted
    # Enforcement sees only Pods. This makes `kubectl apply` object to a bad template.
    pod-security.kubernetes.io/warn: restricted
