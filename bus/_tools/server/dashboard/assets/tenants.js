// Whose data the pages show. A tenant's token decides that. An operator chooses with `tenant` in the address.

import { h } from "./dom.js";
import { clipped } from "./format.js";
import { address } from "./http.js";
import { bus, chosenTenant } from "./live.js";

/** The one tenant that the pages show, if they show one. */
export const shownTenant = () => bus.tenant ?? chosenTenant();

/** It leads to `page`, filtered. A tenant's own token gets none, since all that it sees is its own. */
export const tenantLink = (tenant, page) =>
  tenant && !bus.tenant ? h("a.id", { href: address(page, { tenant }) }, clipped(tenant, 60)) : null;

export const tenantLine = (tenant, page, tag = "p") =>
  tenant && !bus.tenant ? h(`${tag}.faint`, "tenant ", tenantLink(tenant, page)) : null;

/** For the title of a dialog that acts on all that a page selects. */
export const ofChosenTenant = () => (chosenTenant() ? ` of tenant ${chosenTenant()}` : "");

/** This page with its other filters, from its start. The page of one task has nothing to filter, so its list does. */
function addressFor(tenant) {
  const page = location.pathname.split("/").at(-1);
  if (page === "task") return address("tasks", { tenant });
  const kept = Object.fromEntries(new URLSearchParams(location.search));
  return address(page || "./", { ...kept, tenant, cursor: null, offset: null });
}

/** The bar's part. `go(address)` opens a page. */
export function tenantControl(go) {
  if (bus.tenant) return h("span.badge.plain.tenant", { key: "tenant", title: "Your tenant" }, bus.tenant);
  const tenant = chosenTenant();
  if (!tenant && !bus.has_tenants) return null;
  function onsubmit(event) {
    event.preventDefault();
    const { value } = event.target.elements.tenant;
    go(addressFor(value.trim() && value));
  }
  const field = { name: "tenant", "aria-label": "Tenant", placeholder: "All tenants", maxlength: 200, value: tenant };
  // With the key, what was typed gives way when a link or Back changes the filter.
  return h(
    "form.tenant-filter",
    { key: `filter ${tenant}`, onsubmit },
    h("input", field),
    tenant && h("a", { href: addressFor(null), "aria-label": "Show all tenants", title: "Show all tenants" }, "×"),
  );
}
