endpoints:
  big: {url: "https://api.example.com/v1", model: some-large-model, key_env: BIG_KEY}
deployments:
  router: {recipe: recipe.yaml, cron: "0 2 * * *"}
