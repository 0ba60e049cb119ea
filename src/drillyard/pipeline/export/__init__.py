"""A run's model in a form that needs no Drillyard: files, a model card, and the upload."""
