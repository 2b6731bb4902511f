# What clients, or an Ingress with TLS, connect to.
apiVersion: v1
kind: Service
metadata:
  name: worldreel
spec:
  selector: {app: worldreel}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Gives each replica a DNS name, also while it is not ready, so that Prometheus can scrape it.
apiVersion: v1
kind: Service
metadata:
  name: worldreel-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: worldreel}
  ports:
    - {name: http, port: 8000}
---
# A StatefulSet, so that a pod finds its model, compile cache and ledger again. The autoscaler sets the count.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worldreel
spec:
  serviceName: worldreel-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: worldreel}
  template:
    metadata:
      labels: {app: worldreel}
    spec:
      terminationGracePeriodSeconds: 150
      enableServiceLinks: false  # the Service `worldreel` would set WORLDREEL_PORT to tcp://...
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worldreel
          image: worldreel
          envFrom:
            - secretRef: {name: worldreel-fleet}  # WORLDREEL_DATABASE, WORLDREEL_STORE and the bucket's credentials
          env:
            # These weights are for non-commercial use only.
            - {name: WORLDREEL_MODEL, value: robbyant/lingbot-world-v2-14b-causal-fast-diffusers}
            - {name: WORLDREEL_DEVICE, value: cuda}
            - {name: WORLDREEL_RANKS, value: "4"}
            - {name: WORLDREEL_DRAIN_TIMEOUT, value: "120"}
            - {name: WORLDREEL_ADMIT, value: real-time}
            - {name: WORLDREEL_LOG_FORMAT, value: json}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: WORLDREEL_ADVERTISE_URL, value: "http://$(POD_IP):8000"}
            - name: WORLDREEL_REPLICA
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: WORLDREEL_API_KEY
              valueFrom:
                secretKeyRef: {name: worldreel, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "16", memory: 128Gi}
            limits: {nvidia.com/gpu: 4}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # Three hours, since the port opens only once the model is downloaded.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 1080
          # Not /ready: the server replaces its own ranks, and a restart would cut its downloads short.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: hub, mountPath: /hub}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm  # for NCCL
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
    - metadata: {name: hub}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worldreel
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: worldreel}
