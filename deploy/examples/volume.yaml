# A container as a PersistentVolume, and a claim to it. The Secret blobfusecreds
# is looked up in the namespace of the pod.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: mycontainer
spec:
  capacity: {storage: 1Ti} # required, and not enforced
  accessModes: [ReadWriteMany]
  persistentVolumeReclaimPolicy: Retain
  storageClassName: ""
  flexVolume:
    driver: azure/blobfuse
    secretRef: {name: blobfusecreds}
    options:
      container: mycontainer
      # "ro" makes it read-only for every pod. kubelet ignores readOnly here.
      mountoptions: -o rw
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  volumeName: mycontainer
  resources:
    requests: {storage: 1Ti}
