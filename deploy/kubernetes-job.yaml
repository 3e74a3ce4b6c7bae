# A driver for a Dask cluster that is already running. Its workers need this same image, one
# thread each, and the same volume at /data.
apiVersion: batch/v1
kind: Job
metadata:
  name: cellflow
spec:
  backoffLimit: 4
  podFailurePolicy:
    rules:
      # Some images failed, and the rest are complete: running again would change nothing.
      - action: FailJob
        onExitCodes: { operator: In, values: [1] }
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: driver
          image: cellflow
          args: [run, /data/slides, --out, /data/results, --scheduler, "tcp://dask-scheduler:8786"]
          resources:
            requests: { cpu: "1", memory: 2Gi }
          volumeMounts:
            - { name: data, mountPath: /data }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: slides }
