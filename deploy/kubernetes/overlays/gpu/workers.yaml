apiVersion: batch/v1
kind: Job
metadata:
  name: thinwire-worker
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: thinwire-cuda:0.1.0 # where you pushed the image of deploy/docker/cuda.Dockerfile
          env:
            - name: WORKERS_PER_POD
              value: &gpus "4" # the only place where this count is set
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: *gpus}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # A container's own 64 MiB is too little for NCCL.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
