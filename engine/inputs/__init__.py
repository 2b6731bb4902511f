"""What users bring (images, camera files, key scripts), read and checked before a rank sees it."""
