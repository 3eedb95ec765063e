apiVersion: v2
name: flashover
description: Runs Flashover, an inference engine for Qwen4Exp, from one ModelDeployment resource
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
