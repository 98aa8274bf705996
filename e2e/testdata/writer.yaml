# Until /tmp/stop exists it appends to a file that stays open, and writes, renames
# and reads back another through a subPath. Any error ends it.
apiVersion: v1
kind: Pod
metadata: {name: writer}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      workingDir: /data
      command:
        - sh
        - -ec
        - |
          exec 3>log
          i=0
          until [ -e /tmp/stop ]; do
            echo $i >&3
            echo $i | dd of=/part/new conv=fsync status=none
            mv /part/new /part/$i
            [ "$(cat sub/dir/$i)" = $i ]
            i=$((i + 1))
            sleep 0.05
          done
          exec 3>&-
          echo $i
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: data, mountPath: /part, subPath: sub/dir}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: data}
