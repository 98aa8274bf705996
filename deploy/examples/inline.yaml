# A pod with a volume of its own. It needs the Secret blobfusecreds.
apiVersion: v1
kind: Pod
metadata:
  name: inline
spec:
  securityContext: {runAsUser: 1000, fsGroup: 100}
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -ec, "trap 'exit 0' TERM; echo hello >/data/hello.txt; sleep 86400 & wait"]
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      flexVolume:
        driver: azure/blobfuse
        secretRef: {name: blobfusecreds}
        options:
          container: mycontainer
          mountoptions: --file-cache-timeout-in-seconds=120
