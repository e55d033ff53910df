apiVersion: v1
kind: Service
metadata:
  name: thinwire-server
  labels: &labels
    app.kubernetes.io/name: thinwire
    app.kubernetes.io/component: server
spec:
  clusterIP: None
  # Workers retry by themselves. A name that waits for readiness is cached as missing.
  publishNotReadyAddresses: true
  selector: *labels
  ports:
    - {name: grpc, port: 7878}
    - {name: metrics, port: 7879}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: thinwire-server
spec:
  replicas: 0 # becomes SHARDS of job.env
  serviceName: thinwire-server
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: thinwire
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # Each shard should have a machine's link to itself.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: server
          image: thinwire
          command: [thinwire-server]
          args:
            - --listen=0.0.0.0:7878
            - --metrics=0.0.0.0:7879
            - --state-dir=/thinwire/state/shard
            - --threads=2
            - --max-memory=6G # below the limit, so that too large a job is refused, not killed
          env:
            - name: THINWIRE_TOKEN
              valueFrom:
                secretKeyRef: {name: thinwire-token, key: token}
          ports:
            - {name: grpc, containerPort: 7878}
            - {name: metrics, containerPort: 7879}
          # Over HTTP, because the kubelet's gRPC probe cannot use TLS.
          startupProbe:
            httpGet: &health {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300 # time to load a large snapshot
          readinessProbe:
            httpGet: *health
            timeoutSeconds: 5
          livenessProbe:
            httpGet: *health
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /thinwire/state}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 30Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: thinwire-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: thinwire
      app.kubernetes.io/component: server
