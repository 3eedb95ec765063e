# Checks every kernel against its twin on one node's cards. Set the image's registry, the node and the number of GPUs,
# and then read `kubectl logs job/flashover-selftest`.
apiVersion: batch/v1
kind: Job
metadata:
  name: flashover-selftest
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      nodeSelector: {nvidia.com/gpu.product: Tesla-V100-SXM2-32GB}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: selftest
          image: registry.example.com/flashover:0.1.0-cuda12
          command: [flashover, selftest, --device=cuda]
          env:
            - {name: HOME, value: /tmp}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
