# The toy model, on any node's CPU.
apiVersion: serving.flashover.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: demo
spec:
  model: {demo: true}
