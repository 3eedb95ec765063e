"""Runs Flashover on Kubernetes. The `flashover-operator` command and the ModelDeployment are its whole interface."""
