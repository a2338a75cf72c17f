"""What `data=gym` and `env=nemo_gym` agree on."""

REQUEST = "responses_create_params"  # the key of a row's first request to the policy
