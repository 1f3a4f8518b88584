// Writes zod.json: the schemas that zod makes of everyday types, each with a valid value.
import { writeFileSync } from "node:fs";
import { z } from "zod";

const uuid = "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d";
const tree = z.object({
  label: z.string(),
  get children() {
    return z.array(tree).optional();
  },
});
const pets = z.discriminatedUnion("kind", [
  z.object({ kind: z.literal("cat").default("cat"), lives: z.int() }),
  z.object({ kind: z.literal("dog").default("dog"), lives: z.int() }),
]);
const cases = {
  int: [z.int(), -9007199254740991],
  positive: [z.number().positive().lt(1), 0.9],
  step: [z.number().multipleOf(0.5), 2.5],
  nullable: [z.string().nullable(), null],
  enum: [z.enum(["a", "b"]), "b"],
  affixes: [z.string().startsWith("a").endsWith("z").includes("m"), "a m z"],
  regex: [z.string().regex(/^[A-Z]{2}-\d+$/), "AB-12"],
  lowercase: [z.string().lowercase(), "abc 1"],
  email: [z.email(), "ada.l@example.com"],
  url: [z.url(), "https://example.com/"],
  hostname: [z.hostname(), "a.example.com"],
  uuid: [z.uuid(), uuid],
  uuidv4: [z.uuidv4(), uuid],
  nanoid: [z.nanoid(), "V1StGXR8_Z5jdHi6B-myT"],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  e164: [z.e164(), "+15555550100"],
  base64: [z.base64(), "aGk="],
  base64url: [z.base64url(), "aGk"],
  ipv4: [z.ipv4(), "192.0.2.1"],
  ipv6: [z.ipv6(), "2001:db8::1"],
  cidrv4: [z.cidrv4(), "192.0.2.0/24"],
  date: [z.iso.date(), "2024-02-29"],
  time: [z.iso.time(), "08:30:00"],
  datetime: [z.iso.datetime(), "2025-01-31T08:00:00Z"],
  duration: [z.iso.duration(), "P3DT12H30M"],
  tuple: [z.tuple([z.int(), z.string()], z.boolean()), [1, "a", true]],
  record: [z.record(z.string(), z.number()), { a: 1, b: 2 }],
  "record by enum": [z.record(z.enum(["a", "b"]), z.int()), { a: 1, b: 2 }],
  "partial record": [z.partialRecord(z.enum(["a", "b"]), z.int()), { b: 2 }],
  never: [z.object({ a: z.never().optional() }), {}],
  intersection: [z.looseObject({ a: z.int() }).and(z.looseObject({ b: z.int() })), { a: 1, b: 2 }],
  "tagged union": [pets, { kind: "dog", lives: 1 }],
  recursive: [tree, { label: "a", children: [{ label: "b" }] }],
  json: [z.json(), { a: [1, null] }],
};

const lines = Object.entries(cases).map(([name, [type, value]]) => {
  type.parse(value);
  return JSON.stringify({ name, schema: z.toJSONSchema(type, { io: "input" }), value });
});
writeFileSync(new URL("zod.json", import.meta.url), `[\n${lines.join(",\n")}\n]\n`);
