// <ration-meter src="/quota" for="send" noun="question"> shows what the app's
// x-quota-* headers say is left. It never counts or decides: the server does.
{
  const PERIODS = new Map([
    ["minute", "this minute"], ["hour", "this hour"], ["day", "today"],
    ["week", "this week"], ["month", "this month"], ["year", "this year"],
    ...["day", "week", "month", "year"].map((period) => [`billing ${period}`, "this billing period"]),
  ]);

  // Denials that the figures do not explain. The brief ones hold for any request,
  // so the control waits; after the others a smaller request may yet pass.
  const DENIALS = new Map([
    ["held", { text: "Other requests are still running.", brief: true }],
    ["rate_limited", { text: "Too many requests.", brief: true }],
    ["busy", { text: "The service is busy.", brief: true }],
    ["exhausted", { text: "That request would go over a limit." }],
    ["never_fits", { text: "That request is larger than a limit allows." }],
    ["paused", { text: "The service is paused for now.", isPause: true }],
  ]);

  // While nothing is left, a pause applies or src fails, src is asked again at growing
  // intervals: a refund, a smaller settle or a grant can return allowance before the reset.
  const FIRST_RECHECK_MS = 2000;
  const LAST_RECHECK_MS = 60_000;
  const FETCH_TIMEOUT_MS = 10_000;
  const REFRESH_EVENTS = ["visibilitychange", "focus", "online"]; // All of them reach the window.

  // :where() has no specificity, so any rule of the page wins.
  const styles = new CSSStyleSheet();
  styles.replaceSync(`
    :where(ration-meter:not([hidden])) { display: block; --ration-color: var(--ration-ok, #2f9e63) }
    :where(ration-meter[state=near]) { --ration-color: var(--ration-near, #e07b00) }
    :where(ration-meter[state=exhausted]) { --ration-color: var(--ration-exhausted, #dc3545) }
    :where(ration-meter [role=status]) { display: flex; flex-wrap: wrap; gap: 0 1em; justify-content: space-between }
    :where(ration-meter .ration-summary) { font-weight: 600; overflow-wrap: anywhere }
    :where(ration-meter [role=progressbar]) { height: .4em; margin-top: .45em; border-radius: 1em; overflow: hidden; background: #8884 }
    :where(ration-meter[state=ready] [role=progressbar]) { visibility: hidden }
    :where(ration-meter[state=exhausted] [role=progressbar]) { background: var(--ration-color) }
    :where(ration-meter .ration-fill) { height: 100%; border-radius: inherit; background: var(--ration-color) }
    @media (forced-colors: active) { :where(ration-meter [role=progressbar]) { forced-color-adjust: none } }
  `);

  const numberIn = (headers, name) => {
    const value = headers.get(name) ?? "";
    return /^\d{1,19}(\.\d+)?$/.test(value) ? Number(value) : null;
  };

  // Times are kept on the monotonic clock, because the device's own may be wrong.
  const momentIn = (headers, name) => {
    const seconds = numberIn(headers, name);
    return seconds === null ? null : performance.now() + seconds * 1000;
  };

  const decodeDisplayName = (headers) => {
    try {
      return decodeURIComponent(headers.get("x-quota-display-name") ?? "");
    } catch {
      return ""; // The percent-encoding is malformed.
    }
  };

  const quotaIn = (headers) => {
    const limit = numberIn(headers, "x-quota-limit");
    const remaining = numberIn(headers, "x-quota-remaining");
    if (limit === null || remaining === null) return null;
    return {
      limit,
      remaining: Math.min(remaining, limit),
      unit: headers.get("x-quota-unit") ?? "requests",
      window: headers.get("x-quota-window"),
      displayName: decodeDisplayName(headers),
      credit: Math.min(numberIn(headers, "x-quota-credit") ?? 0, remaining),
      until: limit > 0 ? momentIn(headers, "x-quota-reset") : null,
    };
  };

  const stateOf = (quota) => {
    if (!quota) return "ready";
    if (quota.remaining === 0) return "exhausted";
    const last = quota.unit === "requests" && quota.remaining === 1;
    return last || quota.remaining * 5 <= quota.limit ? "near" : "ok";
  };

  // Rounds up, so that nobody comes back too early.
  const spanOf = (ms) => {
    const some = (n, word) => (n ? `${n} ${word}${n === 1 ? "" : "s"}` : "");
    const seconds = Math.ceil(ms / 1000), minutes = Math.ceil(seconds / 60), hours = Math.ceil(minutes / 60);
    if (seconds < 60) return some(seconds, "second");
    if (minutes < 24 * 60) return words(some(Math.floor(minutes / 60), "hour"), some(minutes % 60, "minute"));
    return words(some(Math.floor(hours / 24), "day"), some(hours % 24, "hour"));
  };

  const words = (...parts) => parts.filter(Boolean).join(" ");

  const amountOf = (n, unit) => n.toLocaleString("en", unit === "usd"
    ? { style: "currency", currency: "USD", maximumFractionDigits: n < 0.01 ? 9 : 2, roundingMode: "floor" }
    : {});

  const describe = (quota, noun, plural, period) => {
    const { limit, remaining, unit } = quota ?? { unit: "requests" };
    const [one, many] = unit === "usd" ? [] : unit === "tokens" ? ["token", "tokens"] : [noun, plural];
    const state = stateOf(quota), forPeriod = period && `for ${period}`;
    if (state === "ready") return [`${words(many.charAt(0).toUpperCase() + many.slice(1), period)}: ready`, ""];
    if (state === "exhausted") {
      const all = limit === 1 && one ? `your ${one}` : words("all", amountOf(limit, unit), many);
      return [
        words("No", many ?? "credit", "left", period),
        limit === 0 ? `Your plan includes no ${many ?? "credit"}.` : `${words("You have used", all, forPeriod)}.`,
      ];
    }
    const summary = words(amountOf(remaining, unit), "of", amountOf(limit, unit), limit === 1 ? one : many, "left", period);
    const creditNote = quota.credit ? `Includes ${amountOf(quota.credit, unit)} of credit.` : "";
    if (state === "ok") return [summary, creditNote];
    return [summary, words(remaining === 1 && one ? `${words("Last", one, forPeriod)}.` : "Running low.", creditNote)];
  };

  const element = (tag, attributes, ...children) => {
    const node = document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  };

  // Screen readers announce a live region again even if its text is unchanged.
  const setText = (node, text) => {
    if (node.textContent !== text) node.textContent = text;
  };

  class RationMeter extends HTMLElement {
    static observedAttributes = ["src", "for", "noun", "plural", "window"];

    #quota = null;
    #denial = null;
    #version = 0; // tells a slow answer from src that newer figures have come
    #recheckMs = FIRST_RECHECK_MS;
    #recheckAt = 0;
    #hasFetchFailed = false;
    #timer = 0;
    #started = false;
    #disabled = null; // the control, while it is the meter that disabled it
    #watcher = new MutationObserver(() => this.#render());
    #refreshIfVisible = () => document.hidden || this.refresh();

    #summary = element("span", { class: "ration-summary" });
    #note = element("span", {});
    #countdown = element("span", { "aria-live": "off" });
    #fill = element("div", { class: "ration-fill" });
    #bar = element("div", { role: "progressbar", "aria-valuemin": "0" }, this.#fill);

    connectedCallback() {
      const sheets = this.getRootNode().adoptedStyleSheets;
      if (!sheets.includes(styles)) sheets.push(styles);
      const detail = element("span", { class: "ration-detail" }, this.#note, this.#countdown);
      this.replaceChildren(element("div", { role: "status" }, this.#summary, " ", detail), this.#bar);
      this.tabIndex = -1;
      this.#started = true;
      for (const type of REFRESH_EVENTS) window.addEventListener(type, this.#refreshIfVisible);
      document.addEventListener("DOMContentLoaded", () => this.#render()); // src may answer before the control is parsed
      this.#render();
      this.refresh();
    }

    disconnectedCallback() {
      this.#started = false;
      for (const type of REFRESH_EVENTS) window.removeEventListener(type, this.#refreshIfVisible);
      clearTimeout(this.#timer);
      this.#block(null);
    }

    attributeChangedCallback(name) {
      if (name === "src" && this.#started) {
        this.#learn(null, null);
        this.refresh();
      }
      this.#render();
    }

    /** Learns from the headers of any response from the app. The body is left unread. */
    update({ headers, ok }) {
      const quota = quotaIn(headers), reason = headers.get("x-quota-reason");
      const until = momentIn(headers, "retry-after");
      if (quota?.remaining === 0 && (reason === "exhausted" || reason === "never_fits")) {
        this.#learn({ ...quota, until }, null);
      } else if (reason === "held") {
        this.#learn(this.#quota, { ...DENIALS.get(reason), until }); // its figures are about to change
      } else {
        this.#learn(quota ?? this.#quota, DENIALS.has(reason) ? { ...DENIALS.get(reason), until } : null);
      }
      if (ok === false && !quota && !reason) this.refresh(); // A gateway's error says nothing about the charge.
    }

    /** Asks src for the figures. If it does not answer, the meter keeps what it knows and retries. */
    async refresh() {
      const src = this.getAttribute("src");
      if (!src) return;
      const version = ++this.#version;
      const response = await fetch(src, { cache: "no-store", signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) }).catch(() => null);
      if (version !== this.#version) return;
      if (!response?.ok) return this.#learn(this.#quota, this.#denial, true);
      const quota = quotaIn(response.headers);
      if (response.headers.get("x-quota-reason") === "paused") return this.#learn(quota, DENIALS.get("paused"));
      this.#learn(quota, quota?.remaining !== 0 && this.#denial?.until ? this.#denial : null);
    }

    #needsRecheck() {
      return this.#hasFetchFailed || this.#quota?.remaining === 0 || this.#denial?.isPause;
    }

    #learn(quota, denial, hasFetchFailed = false) {
      if (!this.#needsRecheck()) this.#recheckMs = FIRST_RECHECK_MS;
      this.#hasFetchFailed = hasFetchFailed;
      this.#version++;
      this.#quota = quota;
      this.#denial = denial;
      this.#recheckAt = performance.now() + this.#recheckMs;
      this.#render();
    }

    #tick() {
      const now = performance.now();
      if (now >= (this.#quota?.until ?? Infinity)) {
        this.#quota = null;
        this.refresh();
      } else if (this.#needsRecheck() && now >= this.#recheckAt && !document.hidden) {
        this.#recheckMs = Math.min(this.#recheckMs * 2, LAST_RECHECK_MS);
        this.#recheckAt = now + this.#recheckMs;
        this.refresh();
      }
      if (now >= (this.#denial?.until ?? Infinity)) this.#denial = null;
      this.#render();
    }

    #render() {
      if (!this.#started) return;
      const quota = this.#quota, denial = this.#denial, state = stateOf(quota);
      const noun = this.getAttribute("noun") || "request";
      const plural = this.getAttribute("plural") || `${noun}s`;
      const period = PERIODS.get(quota?.window ?? this.getAttribute("window") ?? "day");
      const [figures, note] = describe(quota, noun, plural, period);
      const summary = quota?.displayName ? `${quota.displayName}: ${figures}` : figures;
      const spent = state === "exhausted";
      const until = spent ? quota.until : denial?.until;

      this.setAttribute("state", state);
      setText(this.#summary, summary);
      setText(this.#note, denial && !spent ? denial.text : note);
      setText(this.#countdown, until ? ` Try again in ${spanOf(Math.max(until - performance.now(), 1))}.` : "");
      this.#renderBar(summary);
      this.#block(spent || (denial?.brief && until) ? this.getRootNode().getElementById(this.getAttribute("for") ?? "") : null);

      clearTimeout(this.#timer);
      if (quota || until || this.#needsRecheck()) this.#timer = setTimeout(() => this.#tick(), 1000);
    }

    #renderBar(summary) {
      const quota = this.#quota;
      const values = { "aria-label": summary, "aria-valuenow": quota?.remaining, "aria-valuemax": quota?.limit };
      for (const [name, value] of Object.entries(values)) {
        if (value === undefined) this.#bar.removeAttribute(name);
        else this.#bar.setAttribute(name, value);
      }
      this.#fill.style.width = `${quota?.remaining ? (100 * quota.remaining) / quota.limit : 0}%`;
    }

    // Disables the control, or with null gives it back. A disabled control drops
    // the keyboard's focus, so the meter keeps the focus meanwhile.
    #block(control) {
      const root = this.getRootNode();
      this.#watcher.disconnect();
      if (this.#disabled && this.#disabled !== control) {
        this.#disabled.disabled = false;
        if (root.activeElement === this) this.#disabled.focus();
        this.#disabled = null;
      }
      if (!control) return;
      if (!control.disabled) {
        if (root.activeElement === control) this.focus();
        control.disabled = true;
        this.#disabled = control;
      }
      // Pages enable their button again after each request.
      this.#watcher.observe(control, { attributeFilter: ["disabled"] });
    }
  }

  if (!customElements.get("ration-meter")) customElements.define("ration-meter", RationMeter);
}
