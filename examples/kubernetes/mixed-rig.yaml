# Two RTX 8000s on one node and two V100s on another, each with a local disk.
#
# If all four cards are in one node, name its type in the chart's values and list the one stage {nodeType: rig}:
#   nodeTypes:
#     rig: {selector: {kubernetes.io/hostname: NODE}, cards: "2xrtx8000,2xv100-32gb"}
apiVersion: serving.flashover.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen
spec:
  model:
    huggingFace: nvidia/Qwen3.8-Flash-Next-NVFP4
  stages:
    - {nodeType: rtx8000, gpus: 2}
    - {nodeType: v100-32gb, gpus: 2}
