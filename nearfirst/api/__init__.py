"""What `import nearfirst` offers: experiments, connections to a center, and estimators."""
