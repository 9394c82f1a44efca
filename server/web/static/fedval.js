// Conveniences only: every page works without this file.
"use strict";

for (const button of document.querySelectorAll("[data-copy]")) {
  button.hidden = !navigator.clipboard;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
  });
}

// Keeps the parts marked data-live up to date, less often while nothing changes.
const live = [...document.querySelectorAll("[data-live]")];
const shortest = live.some((part) => part.dataset.live !== "slow") ? 500 : 3000;

async function refresh(delay) {
  let changed = false;
  if (!document.hidden) {
    // A failed request is no news: the next one may well work.
    const response = await fetch(location.href, { headers: { "Fedval-Refresh": "1" } }).catch(() => null);
    if (response?.redirected) return; // signed out
    if (response?.ok) {
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      for (const part of live) {
        const next = fresh.querySelector(`#${part.id}[data-live]`);
        if (!next) return location.reload();
        if (next.innerHTML !== part.innerHTML && !part.contains(document.activeElement)) {
          part.replaceChildren(...next.childNodes);
          changed = true;
        }
      }
    }
  }
  const wait = changed ? shortest : Math.min(delay * 1.2, 5000);
  setTimeout(refresh, wait, wait);
}

// After a refused form, the address is the form's, not the page's.
if (live.length && !document.querySelector(".error")) setTimeout(refresh, shortest, shortest);
