# A pod with `runtimeClassName: solo5-nabla` runs as a guest, on a node with the label below.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: solo5-nabla
handler: solo5-nabla
scheduling:
  nodeSelector:
    solo5-nabla: "true"
