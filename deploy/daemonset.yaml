apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: blobfused
  labels: {app.kubernetes.io/name: blobfused}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: blobfused}
  template:
    metadata:
      labels: {app.kubernetes.io/name: blobfused}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      containers:
        - name: node-setup
          image: blobfused
          env:
            - {name: ACTION, value: install}
            - {name: BIN_DIR, value: /usr/local/bin} # the path of the volume "bin"
          startupProbe:
            exec: {command: [test, -e, /tmp/done]}
            periodSeconds: 2
            failureThreshold: 43200 # removal waits for the node's last volume
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: settings, mountPath: /etc/blobfused}
            - {name: socket, mountPath: /run/blobfused}
            - {name: bin, mountPath: /node/bin}
            - {name: etc, mountPath: /node/etc}
            - {name: plugins, mountPath: /node/plugins}
      volumes:
        - name: settings
          configMap: {name: blobfused}
        - name: socket
          hostPath: {path: /run/blobfused, type: DirectoryOrCreate}
        - name: bin
          hostPath: {path: /usr/local/bin, type: DirectoryOrCreate}
        - name: etc
          hostPath: {path: /etc/blobfused, type: DirectoryOrCreate}
        # kubelet's --volume-plugin-dir. This is its default; the old driver's
        # installer used /etc/kubernetes/volumeplugins.
        - name: plugins
          hostPath: {path: /usr/libexec/kubernetes/kubelet-plugins/volume/exec, type: Directory}
