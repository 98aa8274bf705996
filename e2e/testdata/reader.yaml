# No volumeMount is read-only, so it is not the container's runtime that refuses a write.
apiVersion: v1
kind: Pod
metadata: {name: reader}
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "trap 'exit 0' TERM; sleep 86400 & wait"]
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: data, mountPath: /part, subPath: dir}
        - {name: data, mountPath: /one, subPath: dir/file}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: data}
