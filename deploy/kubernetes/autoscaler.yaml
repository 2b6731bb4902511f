# It reads worldreel_demand through the custom metrics API; prometheus-adapter.yaml puts it there.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worldreel
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: worldreel}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: worldreel_demand}
        # Below 1, so that a new player need not wait for a pod, and a stream has somewhere to move.
        target: {type: AverageValue, averageValue: 700m}
  behavior:
    # A pod takes minutes to start, so it is given up late. One goes at a time, and hands its streams over.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
