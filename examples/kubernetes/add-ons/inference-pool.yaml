# Lets a gateway with the Gateway API's inference extension choose among the replicas of the model qwen.
# Use it instead of httproute.yaml. docs/routing.md shows how to run the pool's endpoint picker.
apiVersion: serving.flashover.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen
spec:
  model: {huggingFace: nvidia/Qwen3.8-Flash-Next-NVFP4}
  replicas: 2
  apiKeySecret: {name: qwen, key: api-key}  # create it first, since the route opens the model to the outside
  service:
    inferencePool: {}  # the operator makes the pool qwen, whose picker is the Service qwen-epp
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: qwen
spec:
  parentRefs:
    - name: gateway
  hostnames: [qwen.example.com]
  rules:
    - matches:
        - path: {type: Exact, value: /v1/chat/completions}
        - path: {type: Exact, value: /v1/completions}
        - path: {type: Exact, value: /v1/responses}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: qwen}
      timeouts: {request: 0s}
    # The picker of version 1.5 refuses Anthropic's requests, so they go to the model's own address with the rest.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: qwen, port: 8000}
      timeouts: {request: 0s}
