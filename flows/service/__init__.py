"""What running as a service takes: deployments, pools, automations, `up` and `trigger`."""
