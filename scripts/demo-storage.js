// The demo's second way into Azurite, beside the mounts:
//   create CONTAINER | put CONTAINER BLOB TEXT | get CONTAINER BLOB
const { createHmac } = require("node:crypto");

const [verb, container, blob, body] = process.argv.slice(2);
const { AZURE_STORAGE_ACCOUNT: account, AZURE_STORAGE_ACCESS_KEY: key, AZURE_STORAGE_BLOB_ENDPOINT: endpoint } = process.env;

// An account SAS: permissions, service, resource types, start, expiry, address, protocol, version.
const sas = { sp: "rwc", ss: "b", srt: "co", se: new Date(Date.now() + 600e3).toISOString().slice(0, 19) + "Z", sv: "2019-12-12" };
const signed = [account, sas.sp, sas.ss, sas.srt, "", sas.se, "", "", sas.sv, ""].join("\n");
const query = new URLSearchParams({ ...sas, sig: createHmac("sha256", Buffer.from(key, "base64")).update(signed).digest("base64") });

const path = verb === "create" ? `${container}?restype=container&` : `${container}/${blob}?`;
const method = verb === "get" ? "GET" : "PUT";
const headers = verb === "put" ? { "x-ms-blob-type": "BlockBlob" } : {};
fetch(`${endpoint}/${path}${query}`, { method, headers, body }).then(async (reply) => {
  (reply.ok ? process.stdout : process.stderr).write(await reply.text());
  process.exitCode = reply.ok ? 0 : 1;
});
