# Once /tmp/go exists it blocks in a close and in a listing. It ignores SIGTERM.
apiVersion: v1
kind: Pod
metadata: {name: stuck}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      workingDir: /data
      command:
        - sh
        - -ec
        - |
          echo yes >started
          until [ -e /tmp/go ]; do sleep 0.1; done
          ls cold &
          echo written in the outage >started
          sleep 86400
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - name: data
      flexVolume:
        driver: azure/blobfuse
        secretRef: {name: blobfusecreds}
        options: {container: mycontainer}
