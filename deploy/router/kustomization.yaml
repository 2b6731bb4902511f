# Replicas that share no database, behind a router that finds the one that has a clip or a stream.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: worldreel
resources: [../kubernetes, router.yaml]

configMapGenerator:
  - name: worldreel-router
    files: [haproxy.cfg]

patches:
  - target: {kind: Service, name: worldreel}
    patch: |
      - {op: replace, path: /spec/selector, value: {app: worldreel-router}}
  # With no autoscaler, the count is set here. haproxy.cfg lists eight.
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/replicas, value: 2}
      - {op: remove, path: /spec/template/spec/containers/0/envFrom}
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: worldreel}
