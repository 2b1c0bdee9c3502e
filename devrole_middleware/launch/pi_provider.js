// A pi extension that registers the provider that agents.py describes.
export default function registerProvider(pi) {
  const provider = JSON.parse(process.env.DEVROLE_PI_PROVIDER);
  pi.registerProvider(provider.name, provider);
}
