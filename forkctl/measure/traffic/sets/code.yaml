# Writing, explaining and editing programs. An edit repeats much of its prompt, which is where drafts from n-grams gain.
# A model wrote these for forkctl. Changing one changes every figure that was measured with the set.
- prompt: >-
    Write a Python class for a cache that holds at most N items, drops the least recently used one, and lets each item
    expire after a given time. Add type hints, docstrings and pytest tests that do not sleep.
- prompt: |-
    Add type hints and a docstring to each function, and give me the whole file back.

    ```python
    import csv
    from collections import defaultdict

    def read_orders(path):
        with open(path, newline="", encoding="utf-8") as file:
            return [row for row in csv.DictReader(file) if row["status"] != "cancelled"]

    def totals_by_customer(orders):
        totals = defaultdict(float)
        for order in orders:
            totals[order["customer"]] += float(order["price"]) * int(order["quantity"])
        return dict(totals)

    def print_best(totals, count=10):
        ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
        for place, (customer, total) in enumerate(ranked[:count], start=1):
            print(f"{place:>3}. {customer:<30} {total:>10.2f}")
    ```
- prompt: |-
    This function sometimes never returns, and sometimes misses an item. Explain each bug and show the corrected code.

    ```c
    int find(const int *items, int count, int wanted) {
        int low = 0, high = count;
        while (low < high - 1) {
            int middle = (low + high) / 2;
            if (items[middle] == wanted) return middle;
            if (items[middle] < wanted) low = middle - 1;
            else high = middle;
        }
        return -1;
    }
    ```
- prompt: >-
    I have the PostgreSQL tables customers(id, name, country), orders(id, customer_id, placed_at) and
    order_lines(order_id, product, quantity, price). Write a query for the three best customers of each country in each
    month of last year, explain it clause by clause, and say which indexes it needs.
- prompt: |-
    Rewrite this with async and await, keep its behaviour, and give me the complete code.

    ```javascript
    function loadProfile(userId, done) {
      fetch(`/api/users/${userId}`)
        .then((response) => {
          if (!response.ok) throw new Error(`Could not load the user: ${response.status}`);
          return response.json();
        })
        .then((user) =>
          fetch(`/api/teams/${user.teamId}/members?limit=50`)
            .then((response) => response.json())
            .then((members) => done(null, { user, colleagues: members.filter((m) => m.id !== user.id) }))
        )
        .catch((error) => done(error));
    }
    ```
- prompt: >-
    Explain ownership, borrowing and lifetimes in Rust to a Java programmer. For each, show a short program that the
    compiler rejects, say what could go wrong if it were allowed, and show the fix.
- prompt: >-
    Write a Bash script that backs up a folder to a dated archive, checks the archive, keeps the last seven and logs what it
    did. It must cope with spaces in names and stop at the first error. Comment each part.
- prompt: |-
    Rename `Store` to `Inventory`, make it safe for several goroutines, and print the whole file.

    ```go
    package stock

    import "fmt"

    type Store struct {
        counts map[string]int
    }

    func NewStore() *Store {
        return &Store{counts: make(map[string]int)}
    }

    func (s *Store) Add(product string, quantity int) {
        s.counts[product] += quantity
    }

    func (s *Store) Take(product string, quantity int) error {
        if s.counts[product] < quantity {
            return fmt.Errorf("only %d of %s left, and %d wanted", s.counts[product], product, quantity)
        }
        s.counts[product] -= quantity
        return nil
    }
    ```
- prompt: >-
    Write a React component in TypeScript for a search box that waits until the user stops typing, cancels requests that are
    out of date, shows loading and error states, and can be used with the keyboard alone.
- prompt: |-
    Review this handler as a senior colleague would. List the problems by how serious they are, then rewrite it.

    ```python
    @app.route("/invoices")
    def invoices():
        connection = sqlite3.connect("shop.db")
        rows = connection.execute("SELECT * FROM invoices").fetchall()
        result = []
        for row in rows:
            customer = connection.execute("SELECT name FROM customers WHERE id = ?", (row[1],)).fetchone()
            try:
                result.append({"id": row[0], "customer": customer[0], "total": round(row[2] * 1.2, 2)})
            except:
                pass
        return json.dumps(result)
    ```
- prompt: >-
    Implement Dijkstra's shortest paths in modern C++ with a priority queue. Return the path as well as its length, explain
    the running time, and show a small graph on which a negative edge gives a wrong answer.
- prompt: |-
    Convert this configuration to JSON, and then write a JSON Schema for it.

    ```yaml
    service: thumbnails
    listen: {port: 8080, backlog: 128}
    workers: 4
    storage:
      folder: /var/lib/thumbnails
      keep_days: 30
    sizes:
      - {name: small, width: 160, height: 120, crop: true}
      - {name: medium, width: 640, height: 480, crop: false}
    logging: {level: info, format: json}
    ```
- prompt: >-
    I committed to the wrong branch three times, and have already pushed the first of those commits. Explain how to move the
    work with git, command by command, what each does to the history, and how to recover if I make a mistake.
- prompt: |-
    Write thorough JUnit tests for this method, including the edge cases, and say what each test is for.

    ```java
    public static List<int[]> merge(List<int[]> ranges) {
        List<int[]> sorted = new ArrayList<>(ranges);
        sorted.sort(Comparator.comparingInt(range -> range[0]));
        List<int[]> merged = new ArrayList<>();
        for (int[] range : sorted) {
            int[] last = merged.isEmpty() ? null : merged.get(merged.size() - 1);
            if (last != null && range[0] <= last[1]) last[1] = Math.max(last[1], range[1]);
            else merged.add(range.clone());
        }
        return merged;
    }
    ```
- prompt: >-
    Design the HTTP API of a service that lends tools between neighbours. Give the resources, methods, status codes and
    example bodies, and explain how it pages through lists and prevents two people from booking the same drill.
- prompt: >-
    Write a tokenizer and a recursive-descent parser in Python for arithmetic with brackets, unary minus and powers. Errors
    must name the column. Show how it handles -2 ** (3 + 1) / 4.
