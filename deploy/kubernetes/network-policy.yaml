# Nothing reaches Truetally but pods, of any namespace, with the label truetally-client=true.
# Give it to your application or ingress controller, and to Prometheus.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: truetally
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: truetally
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              truetally-client: "true"
      ports:
        - port: http
