# Streams need a proxy that does not buffer, and that waits through a long prompt. These annotations are ingress-nginx's.
# Set apiKeySecret on the model before you open it to others. /health, /live and /metrics need no key, so only /v1 is routed.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: qwen
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m
spec:
  ingressClassName: nginx
  tls:
    - {hosts: [qwen.example.com], secretName: qwen-tls}
  rules:
    - host: qwen.example.com
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: qwen, port: {name: http}}
