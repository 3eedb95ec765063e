# One H100, behind a key: kubectl create secret generic qwen --from-literal=api-key="$(openssl rand -hex 24)"
apiVersion: serving.flashover.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen
spec:
  model:
    huggingFace: nvidia/Qwen3.8-Flash-Next-NVFP4
  stages:
    - {nodeType: h100, gpus: 1}
  apiKeySecret: {name: qwen, key: api-key}
