# A replica is one pod, which runs a scheduler and one worker on each of the pod's GPUs.
apiVersion: apps/v1
kind: Deployment
metadata: {name: nanoserve-engine}
spec:
  progressDeadlineSeconds: 2100 # This must be longer than load_timeout.
  strategy:
    # One replica may be unavailable, so that an update can proceed without a spare GPU.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: nanoserve
      app.kubernetes.io/component: engine
      nanoserve-scheduler: "true"
  template:
    metadata: {labels: *labels}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: nanoserve-service
          args: [scheduler, "--scheduler-address=0.0.0.0:50052", --probe-port=8001]
          envFrom: &settings [{configMapRef: {name: nanoserve}}]
          # Each container gets only the keys of the Secret that it needs.
          env:
            - &cluster-key
              name: NANOSERVE_CLUSTER_KEY
              valueFrom: {secretKeyRef: {name: nanoserve, key: NANOSERVE_CLUSTER_KEY}}
          ports: [{name: grpc, containerPort: 50052}]
          startupProbe: {httpGet: {path: /health/live, port: 8001}, periodSeconds: 2, failureThreshold: 30}
          readinessProbe: {httpGet: {path: /health, port: 8001}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /health/live, port: 8001}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext: &unprivileged {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        - name: workers
          image: nanoserve-gpu-worker
          args:
            - worker
            - --node-rank=0
            - --tensor-parallel-size=1 # Keep this equal to nvidia.com/gpu.
            - --probe-port=8002
            # With cuda, a missing driver is an error. With auto, the worker could run on the CPU.
            - --device=cuda
            # The default, 0.9, is the threshold of the NanoserveMemoryHigh alert.
            - --gpu-memory-utilization=0.85
          envFrom: *settings
          env:
            - *cluster-key
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: nanoserve, key: HF_TOKEN, optional: true}}
          startupProbe: {httpGet: {path: /health/live, port: 8002}, periodSeconds: 2, failureThreshold: 30}
          readinessProbe: {httpGet: {path: /health, port: 8002}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /health/live, port: 8002}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "2", memory: 8Gi, nvidia.com/gpu: 1}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
          securityContext: *unprivileged
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: triton-cache, mountPath: /triton-cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        # Triton's compiled kernels survive a restart of the container here.
        - {name: triton-cache, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
