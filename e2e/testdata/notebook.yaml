# A notebook pod as its users write it for blobfuse: two read-only volumes, one
# writable, and fsGroup.
apiVersion: v1
kind: Pod
metadata: {name: notebook}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 30
  securityContext: {fsGroup: 100, runAsUser: 1000, runAsGroup: 0}
  initContainers:
  - {name: init, image: "busybox:1.37", command: ["true"]}
  containers:
  - name: notebook
    image: busybox:1.37
    # A bare sleep as pid 1 ignores SIGTERM and adds 30 s to every deletion.
    command: [sh, -c, "trap 'exit 0' TERM; sleep 86400 & wait"]
    volumeMounts:
    - {name: radar, mountPath: /radar, readOnly: true}
    - {name: scratch-blob, mountPath: /scratch-blob}
    - {name: earth, mountPath: /earth, readOnly: true}
  volumes:
  - name: radar
    flexVolume:
      driver: azure/blobfuse
      readOnly: true
      secretRef: {name: blobfusecreds}
      options:
        container: radar
        tmppath: /tmp/radar
        mountoptions: --file-cache-timeout-in-seconds=600
  - name: scratch-blob
    flexVolume:
      driver: azure/blobfuse
      secretRef: {name: blobfusecreds}
      options:
        container: scratch
        tmppath: /tmp/scratch-blob
        mountoptions: --file-cache-timeout-in-seconds=600
  - name: earth
    flexVolume:
      driver: azure/blobfuse
      readOnly: true
      secretRef: {name: earthblobfusecreds}
      options:
        container: earth
        tmppath: /tmp/earth
        mountoptions: --file-cache-timeout-in-seconds=600
