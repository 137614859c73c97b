# One run on two nodes: kubectl apply -f docker/kubernetes.yaml. Needs Kubernetes 1.31. It has not been run.
# Edit the image, the script, the GPUs, the claim, and the number of nodes in three places.
apiVersion: v1
kind: Service
metadata:
  name: hardy
spec:
  clusterIP: None # Gives the first pod the name hardy-0.hardy.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: hardy
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hardy
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A pod is replaced after exit 75, or a kill. That happens at most this often, not counting evictions.
  backoffLimit: 100
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      - action: FailJob # Failed, wrong usage, or stopped: running it again will not help.
        onExitCodes:
          operator: In
          values: [1, 2, 130]
  template:
    spec:
      subdomain: hardy
      restartPolicy: Never # The policy above applies only to this.
      terminationGracePeriodSeconds: 300 # Time for the last save.
      containers:
        - name: hardy
          image: hardy:latest
          command:
            - hardy
            - run
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=hardy-0.hardy
            - --nproc-per-node=gpu
            - examples/digits.py
            - trainer.run_dir=/runs/digits
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - name: runs
              mountPath: /runs
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: hardy-runs # ReadWriteMany.
        - name: shared-memory
          emptyDir:
            medium: Memory
