# Text-to-SQL: the model's query runs on SQLite in a sandbox, and its rows are compared outside. See docs/sandboxes.md.
# It needs no GPU. To run it without a cluster: rljob run examples/sandboxes/sql.yaml --output runs/sql
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: sql
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
  data:
    systemPrompt: Reply with one SQL query on the table parts(name, price, stock).
    train:
      seeds: {count: 10000}
    validation:
      - name: held-out
        seeds: {first: 10000, count: 48}
  environment: {gym: "shop:Shop", configMap: shop, maxTurns: 1, maxTokens: 128}
  sandbox: {memory: 256Mi}
  grpo: {promptsPerStep: 4, generationsPerPrompt: 8, maxNewTokens: 20}
  optimizer: {learningRate: 1.0e-5}
  validation: {everySteps: 4}
  stop: {metric: accuracy, threshold: 0.8}
  checkpoint: {keepBest: 0}
  maxSteps: 40
  trainer: {gpus: 0}
  generation: {engine: transformers, gpus: 0}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop
data:
  shop.py: |
    import json
    import random
    import re

    COLUMNS = ["name", "price", "stock"]
    # This program runs in the sandbox. It gets the table and the query, and never the right answer.
    RUN_QUERY = """
    import json, sqlite3, sys
    rows, query = json.load(sys.stdin)
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE parts(name, price, stock)")
    database.executemany("INSERT INTO parts VALUES (?, ?, ?)", rows)
    print(json.dumps(database.execute(query).fetchall()))
    """


    class Shop:
        """Asks one question about a random table. The query is right if it returns the right rows, in any order."""

        def reset(self, seed):
            draw = random.Random(seed)
            prices, stocks = (draw.sample(range(100), 100) for _ in range(2))
            self.rows = [[f"part {at}", prices[at], stocks[at]] for at in range(100)]
            shown, tested = draw.randrange(3), draw.choice([1, 2])
            limit, side = draw.randint(10, 90), draw.choice(["above", "below"])
            sign = 1 if side == "above" else -1
            self.answer = sorted([row[shown]] for row in self.rows if sign * (row[tested] - limit) > 0)
            return f"List the {COLUMNS[shown]} of the parts whose {COLUMNS[tested]} is {side} {limit}."

        def step(self, reply, sandbox):
            query = re.search(r"SELECT[^;`]*", reply, re.IGNORECASE)
            if not query:
                return "That is no query.", 0, True
            result = sandbox.run(["python3", "-I", "-c", RUN_QUERY], 2, input=json.dumps([self.rows, query[0]]))
            if result.exit_code or result.is_cut:
                return str(result)[-200:], 0, True
            return "", float(sorted(json.loads(result.stdout), key=str) == sorted(self.answer, key=str)), True
