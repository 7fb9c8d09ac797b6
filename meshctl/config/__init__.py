"""A run's config: `spec` says what it holds, `reader` fills it from YAML or a dict."""
