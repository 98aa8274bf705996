# A Deployment on the claim of volume.yaml. In an update the new pod mounts the
# volume while the old one still has it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: greeter
spec:
  selector:
    matchLabels: {app: greeter}
  template:
    metadata:
      labels: {app: greeter}
    spec:
      containers:
        - name: main
          image: busybox:1.37
          command:
            - sh
            - -ec
            - |
              trap 'exit 0' TERM
              echo "hello from $HOSTNAME" >"/data/$HOSTNAME.txt"
              cat /data/greeter-*.txt
              sleep 86400 & wait
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: data}
