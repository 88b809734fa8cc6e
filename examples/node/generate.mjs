// A client built from protos/ alone: npm install && node generate.mjs [HOST:PORT]
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../protos/kvmesh/v1/inference.proto", import.meta.url));
const definition = loader.loadSync(proto, { defaults: true, enums: String });
const { Inference } = grpc.loadPackageDefinition(definition).kvmesh.v1;
const target = process.argv[2] ?? "127.0.0.1:50051";
const client = new Inference(target, grpc.credentials.createInsecure());

const metadata = new grpc.Metadata();
if (process.env.KVMESH_API_KEY) {
  metadata.set("authorization", `Bearer ${process.env.KVMESH_API_KEY}`);
}

const request = {
  messages: [{ role: "user", content: "What is the capital of France?" }],
  maxTokens: 32,
  temperature: 0,
};
const deadline = Date.now() + 60_000;
for await (const response of client.generate(request, metadata, { deadline })) {
  process.stdout.write(response.text);
  if (response.usage) console.log(`\n${response.usage.completionTokens} tokens`);
}
client.close();
