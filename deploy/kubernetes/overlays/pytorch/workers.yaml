apiVersion: batch/v1
kind: Job
metadata:
  name: thinwire-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          image: thinwire-torch:0.1.0 # any image with bash, PyTorch and thinwire's Python package
          args: [python, /thinwire/code/train.py]
          env:
            # PyTorch's caches need a home, and a name for a user that the image may not list.
            - {name: HOME, value: /tmp}
            - {name: USER, value: thinwire}
            - {name: OMP_NUM_THREADS, value: "1"} # else each worker starts one per core of the host
          resources:
            requests: {memory: 32Gi}
            limits: {memory: 32Gi}
          volumeMounts:
            - {name: code, mountPath: /thinwire/code, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: code
          configMap: {name: thinwire-code}
        - name: tmp
          emptyDir: {}
        # A DataLoader's processes pass their batches through it.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
