# Untested. It answers `slipring ping` and `slipring perf` on its node's adapter.
# First: kubectl create secret generic slipring --from-file=key=slipring.key
apiVersion: v1
kind: Pod
metadata:
  name: slipring
spec:
  # RoCE needs an address on the adapter's interface.
  hostNetwork: true
  containers:
    - name: slipring
      image: slipring
      imagePullPolicy: IfNotPresent
      args: [serve, --listen, "0.0.0.0:7471"]
      env:
        - name: SLIPRING_KEY_FILE
          value: /etc/slipring/key
      resources:
        limits:
          # The name that your RDMA device plugin gives.
          rdma/hca_shared_devices_a: 1
      securityContext:
        # A pod cannot set its memlock limit, and only root keeps an added capability.
        runAsUser: 0
        capabilities:
          drop: [ALL]
          add: [IPC_LOCK]
      readinessProbe:
        tcpSocket:
          port: 7471
      volumeMounts:
        - name: key
          mountPath: /etc/slipring
          readOnly: true
  volumes:
    - name: key
      secret:
        secretName: slipring
        defaultMode: 0400
