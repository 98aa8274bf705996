apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
resources: [daemonset.yaml]
images:
  - name: blobfused
    newName: registry.example/blobfused
    newTag: dev
# The ConfigMap's name holds a hash, so a change to the file rolls out.
configMapGenerator:
  - name: blobfused
    files: [config.yaml]
    options:
      labels: {app.kubernetes.io/name: blobfused}
