apiVersion: apps/v1
kind: Deployment
metadata:
  name: worldreel-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: worldreel-router}
  template:
    metadata:
      labels: {app: worldreel-router}
    spec:
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: haproxy:3.2
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: REPLICAS, value: "worldreel-replicas.$(NAMESPACE).svc.cluster.local:8000"}
            - {name: LISTEN, value: ":8080"}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # Its own port only: with no replica ready, it must still route downloads.
          readinessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 5
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: worldreel-router}
