apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: thinwire-server
spec:
  template:
    spec:
      containers:
        - name: server
          volumeMounts:
            - {name: tls, mountPath: /thinwire/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: thinwire-server-tls, defaultMode: 288} # 0440
---
apiVersion: batch/v1
kind: Job
metadata:
  name: thinwire-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: THINWIRE_TLS_CA, value: /thinwire/tls/ca.crt}
            - {name: THINWIRE_TLS_CERT, value: /thinwire/tls/tls.crt}
            - {name: THINWIRE_TLS_KEY, value: /thinwire/tls/tls.key}
          volumeMounts:
            - {name: tls, mountPath: /thinwire/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: thinwire-worker-tls, defaultMode: 288} # 0440
