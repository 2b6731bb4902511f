apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: worldreel
resources: [replicas.yaml, autoscaler.yaml]

# Where you pushed the image.
images:
  - name: worldreel
    newName: registry.example.com/worldreel
    newTag: 0.1.0
