apiVersion: v2
name: tensoryard
description: A daemon that holds the state that ML jobs share
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
