# One node with four V100s. With less than about 70 GiB of free host memory, the PLE table stays in its files.
apiVersion: serving.flashover.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen
spec:
  model:
    huggingFace: nvidia/Qwen3.8-Flash-Next-NVFP4
  stages:
    - {nodeType: v100-32gb, gpus: 4}
  engine:
    maxNumSeqs: 16
