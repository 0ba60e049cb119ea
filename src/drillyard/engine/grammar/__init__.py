"""Tool calls by grammar: which tokens a model may write next."""
