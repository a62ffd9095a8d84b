# A KubeRay cluster with quotas. It needs no privileges, hostPID or host path, and is written for
# the "restricted" Pod Security Standard. Replace the image with the one that you pushed.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rayquota
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 1000
          seccompProfile:
            type: RuntimeDefault
        containers:
          - name: ray-head
            image: &image rayquota-xdit:latest
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            env:
              # NVIDIA's base image asks for every card of the host. The head was given none.
              - name: NVIDIA_VISIBLE_DEVICES
                value: void
            resources:
              limits:
                cpu: "2"
                memory: 8Gi
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          securityContext: *pod-security
          containers:
            # A pod takes whole cards, and rayquota divides them among its actors. Its ledger is
            # in /dev/shm, which KubeRay mounts from memory.
            - name: ray-worker
              image: *image
              securityContext: *container-security
              resources:
                limits:
                  cpu: "16"
                  memory: 128Gi
                  nvidia.com/gpu: "2"
